"""One file for each command: flags in, one library call, one view out."""
