"""What the ranks of test_hosts.py run of the optimizers. Only some of them import PyTorch."""

import numpy as np

import distopt
import lossy_references as formulas
from distopt.training.lossy import Int8Reducer
from distopt.world.lifecycle import current_world
from hosts.cases import assert_alike_on_all_ranks, least_sent


def ranks_by_host():
    hosts = np.array(distopt.allgather_object(current_world().place.host))
    return [np.flatnonzero(hosts == host) for host in np.unique(hosts)]


def int8_rounds_once_for_each_host():
    reducer, expected = Int8Reducer(distopt.global_process_set), formulas.Int8Mean()
    hosts, size = ranks_by_host(), distopt.size()
    for update in range(3):
        long = np.random.default_rng(update).normal(size=300_001 + size).astype(np.float32)
        by_rank = [[*formulas.noise(update, r), long[r : r - size].copy()] for r in range(size)]
        by_host = [formulas.exact_mean([by_rank[rank] for rank in host]) for host in hosts]
        means = expected(formulas.weighed(by_host, list(map(len, hosts))))
        reducer.reduce_once(dict(enumerate(own := by_rank[distopt.rank()])), 1.0)
        formulas.assert_close_but_for_ties(own, means, level=0.05)
        assert_alike_on_all_ranks(own[-1])

    tensor = np.ones(1 << 21, np.float32)
    exact = least_sent(distopt.allreduce, tensor)
    assert least_sent(reducer.reduce_once, {0: tensor}, 1.0) <= 0.27 * exact


def sharded_optimizers_equal_one_process():
    """In one pass, in two, and by owners. Later steps send buckets during backward."""
    import torch

    from sharded import adamw, assert_equal_states, rmsprop
    from twins import Twins

    def loss_of(params, rank):
        return sum((param * (rank + 1)).sin().sum() for param in params)

    for make, clip in ((adamw, None), (adamw, distopt.ClipNorm(0.5)), (rmsprop, None)):
        torch.manual_seed(0)
        params = (torch.randn(count, dtype=torch.float64) for count in (150_001, 1, 37))
        twins = Twins(torch.nn.ParameterList(params), make, clip=clip, shard=True)
        for _ in range(4):
            twins.zero_grad()
            twins.backward(loss_of)
            if clip:
                torch.nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.5)
            twins.step()
        twins.check()
        assert_equal_states(twins)


def sharded_steps_send_what_plain_ones_do():
    import torch

    import distopt.torch as dist

    def bytes_of_a_step(make, shard):
        params = [torch.ones(100_000, requires_grad=True) for _ in range(6)]
        optimizer = dist.DistributedOptimizer(make(params), shard=shard)

        def step():
            optimizer.zero_grad()
            sum(param.square().sum() for param in params).backward()
            optimizer.step()

        return sum(dist.allgather_object(least_sent(step) * (dist.local_rank() == 0)))

    plain = bytes_of_a_step(torch.optim.AdamW, False)
    for make in (torch.optim.AdamW, torch.optim.RMSprop):
        assert bytes_of_a_step(make, True) <= 1.03 * plain


def hosts_are_the_workers_of_diloco():
    from lossy_learners import learner_of

    hosts, rank, settings = ranks_by_host(), distopt.rank(), distopt.DiLoCo(every=3)
    learner, expected = learner_of("pytorch", local_steps=settings), formulas.Apart(2, settings)
    for update in range(7):
        by_rank = [formulas.noise(update, peer) for peer in range(distopt.size())]
        learner.step_with_decay(by_rank[rank], 1 + rank)
        by_host = [formulas.weighed([by_rank[peer] for peer in own], 1 + own) for own in hosts]
        expected.step(list(map(formulas.exact_mean, by_host)), [sum(1 + own) for own in hosts])
        formulas.assert_close(learner.weights(), expected.weights[current_world().place.host])
    assert not learner.is_same_on_all_ranks()
    learner.merge()
    assert learner.is_same_on_all_ranks()
