"""The remedies, one to a folder. Each proposes rewrites of a program, and chooses nothing."""
