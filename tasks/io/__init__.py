"""File systems: files and folders on a disk or behind a URL, and the driver's index on its local disk."""
