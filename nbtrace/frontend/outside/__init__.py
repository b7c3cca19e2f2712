"""The world outside a traced function: what it reads there, draws from it and stores in it."""
