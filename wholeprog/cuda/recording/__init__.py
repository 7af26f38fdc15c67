"""`wholeprog exec --record`: from the operations that a program ran to a plan that repeats them."""
