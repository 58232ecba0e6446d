"""The paper's study: its recipes, its published figures, and the tables that set ours beside them."""
