"""Every network, and the ways of loading and storing one."""
