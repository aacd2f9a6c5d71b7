"""Between hosts, the exchange overlaps with backward without being asked to."""

from hosts.namespaces import hosts_or_skip


def test_gradients_cross_the_link_while_backward_waits(jobs):
    program = """
        import time

        import torch

        import distopt.torch as dist
        from hosts.namespaces import bytes_sent

        def wait_for_the_link(_):
            while bytes_sent() < before + model[1].weight.nbytes:
                time.sleep(0.01)

        dist.init()
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(2)))
        optimizer = dist.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0))
        for step in range(2):
            optimizer.zero_grad()
            dist.barrier()
            before, hidden = bytes_sent(), model[0](torch.full((1, 512), float(dist.rank())))
            if step:
                hidden.register_hook(wait_for_the_link)
            model[1](hidden).sum().backward()
            optimizer.step()
        mean = model[0](torch.full((1, 512), 0.5))
        torch.testing.assert_close(model[1].weight.grad, mean.expand(512, 512))
    """
    with hosts_or_skip(2, bits_per_second=1e9) as hosts:
        assert jobs.run(program, 2, launcher=hosts.launcher(jobs.launcher, [1, 1])).status == 0
