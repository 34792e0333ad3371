import sys

from laplacer.cli import main

if __name__ == "__main__":
    sys.exit(main())
