"""Reading what users have stored. An earlier format is upgraded here, so other code sees only the current one."""
