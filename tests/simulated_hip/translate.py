"""`translate.py LLVM-DIS LLC CC TARGET BITCODE` prints AMD bitcode as an x86 shared library.

Each llvm.amdgcn intrinsic becomes a call to waves.c or matrix.c, and each kernel gets a `Kernel`
(waves.h). The flags on float instructions stay, so x86 fuses a multiply-add exactly where AMD may.
"""

import itertools
import re
import subprocess
import sys

KERNEL = re.compile(r"^define .*amdgpu_kernel void @(\w+)\((.*)\) [^(\n]*?#(\d+).*\{$", re.M)
MEETINGS = "ballot|ds_bpermute|mfma|readfirstlane|readlane|s_barrier|wave_barrier|wmma"


def described(kernel, ir):
    """A function that calls the kernel with a table of addresses, and the Kernel that names it."""
    name, parameters, attributes = kernel.groups()
    lines, passed, sizes = [], [], []
    for k, parameter in enumerate(re.findall(r"\s*(.+?) %\w+(?:,|$)", parameters)):
        lines.append(f"%slot{k} = getelementptr ptr, ptr %table, i32 {k}")
        lines.append(f"%address{k} = load ptr, ptr %slot{k}")
        by_address = re.search(r"byref\((.*?)\)", parameter)
        kind = by_address[1] if by_address else re.match(r"<.*?>|\S+", parameter)[0]
        lines.append(f"%value{k} = load {kind}, ptr %address{k}")
        passed.append(f"ptr %address{k}" if by_address else f"{kind} %value{k}")
        sizes.append(f"i32 ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i32)")
    pointers = sum(1 << k for k, each in enumerate(passed) if each.startswith("ptr %value"))
    limit = re.search(rf'^attributes #{attributes} .*flat-work-group-size"="\d+,(\d+)', ir, re.M)
    numbers = f"[{len(sizes) + 1} x i32]"
    return "\n".join(
        [
            f"define private void @{name}.entry(ptr %table) {{",
            *lines,
            f"call void @{name}({', '.join(passed)})\nret void\n}}",
            f"@{name}.sizes = constant {numbers} [{', '.join([f'i32 {len(sizes)}', *sizes])}]",
            f"@{name}.kernel = constant {{ptr, ptr, i64, i64, ptr, ptr, ptr}} {{ptr @{name}.entry,",
            f"ptr @{name}.sizes, i64 {pointers}, i64 {limit[1]}, ptr @target,",
            "ptr @__start_lds, ptr @__stop_lds}\n",
        ]
    )


def for_x86(ir, target):
    ir = re.sub(r"^(@.*addrspace\(3\) global .*?)(, align)", r'\1, section "lds"\2', ir, flags=re.M)
    ir = re.sub(r',? addrspace\(\d\)| syncscope\("[^"]*"\)', "", ir)
    ir += "".join(described(kernel, ir) for kernel in KERNEL.finditer(ir))
    ir = re.sub(r"^(target |@llvm\.).*|amdgpu_kernel | byref\(.*?\)| immarg", "", ir, flags=re.M)
    ir = re.sub(r"^(attributes #\d+) = .*", r"\1 = { nounwind }", ir, flags=re.M)
    ir = ir.replace("addrspacecast", "bitcast")
    ir = re.sub(r"@llvm\.(amdgcn[\w.]+)", lambda call: "@" + call[1].replace(".", "_"), ir)

    # Where lanes meet, they say where in the program they are.
    places = itertools.count(1)

    def with_place(call):
        place = "i32" if call[1].startswith("declare") else f"i32 {next(places)}"
        return f"{call[1]}({place}{call[2] or ', '}"

    ir = re.sub(rf"^(.*@amdgcn_(?:{MEETINGS})\w*)\((\))?", with_place, ir, flags=re.M)
    return f"""{ir}
        @target = private constant [{len(target) + 1} x i8] c"{target}\\00"
        @never_empty = global i8 0, section "lds"
        @__start_lds = external hidden global i8
        @__stop_lds = external hidden global i8
    """


def main(disassembler, llc, cc, target, bitcode):
    ir = subprocess.check_output([disassembler, bitcode, "-o", "-"], text=True)
    options = ["-mtriple=x86_64-linux-gnu", "-mcpu=x86-64-v3", "-relocation-model=pic", "-O1"]
    command = [llc, *options, "-filetype=obj", "-o", f"{bitcode}.o"]
    subprocess.run(command, input=for_x86(ir, target), text=True, check=True)
    subprocess.run([cc, "-shared", "-nostdlib", f"{bitcode}.o", "-o", f"{bitcode}.so"], check=True)
    with open(f"{bitcode}.so", "rb") as library:
        sys.stdout.buffer.write(library.read())


if __name__ == "__main__":
    main(*sys.argv[1:])
