"""`command.py ARGUMENT...` is the command `vllm`, also on a machine without a GPU."""

import cpu_platform  # noqa: F401
from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    main()
