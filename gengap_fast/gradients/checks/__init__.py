"""Trials and checks that compare a fast result with a plain one."""
