import sys

from rapt._cli import main

if __name__ == "__main__":
    sys.exit(main())
