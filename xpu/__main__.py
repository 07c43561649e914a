from xpu.cli import main

main()
