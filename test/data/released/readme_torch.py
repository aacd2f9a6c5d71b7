import torch
import distopt.torch as dist

dist.init()
torch.manual_seed(dist.rank())  # each rank has data of its own
x = torch.randn(256, 4)
y = x.sum(1, keepdim=True)

model = torch.nn.Linear(4, 1)
optimizer = dist.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1))
for _ in range(50):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
print(model.weight.tolist())  # the same on every rank
