"""What a program holds and when, who holds it, and how long it takes."""
