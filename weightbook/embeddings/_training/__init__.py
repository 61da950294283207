"""How a dynamic table learns: the gradients of its rows, and the optimizer that applies them."""
