"""What makes two runs, two plugins or two metrics the same one."""
