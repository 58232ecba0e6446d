"""Pure color math, on float tensors `(..., 3, H, W)` in 0..1 unless a function says otherwise."""
