"""Tar and zip archives, whose members are read in place as if they were the files of a folder."""
