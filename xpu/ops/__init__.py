"""The ops. Each checks its arguments, lays them out and launches."""
