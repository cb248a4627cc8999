import sprout
import torch

for dtype in (torch.float16, torch.float32):
    for length in (1024, 1001):
        x = torch.empty(length, dtype=dtype)
        sprout.scale_add(x, 2.0)
        sprout.scale_add(x, 2.0, x)

square = torch.empty(256, 256, dtype=torch.float16)
sprout.add_product(square, square, torch.empty(256, 256))
