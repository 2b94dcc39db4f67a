"""`python -m tfm.cli`, which is also how torchrun starts tfm."""

from tfm.cli.app import main

if __name__ == "__main__":
    main()
