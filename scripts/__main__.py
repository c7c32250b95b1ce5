"""Entry point of `python -m tasktap.scripts`."""

from tasktap.scripts import main

if __name__ == "__main__":
    main()
