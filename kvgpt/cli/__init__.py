"""The `kvgpt` command, and each command's terminal side."""
