"""Collectives between real, separate hosts."""

import pytest

from hosts.namespaces import hosts_or_skip


@pytest.fixture
def run_on_hosts(jobs):
    def run(program, ranks):
        with hosts_or_skip(len(ranks)) as hosts:
            launcher = hosts.launcher(jobs.launcher, ranks)
            outcome = jobs.run(program, sum(ranks), launcher=launcher, timeout=240)
            assert outcome.status == 0
            for host in range(len(ranks)):
                assert not list(hosts.shared_memory(host).glob("distopt*"))
        return outcome.output

    return run


def test_results_and_traffic_in_every_layout(run_on_hosts):
    program = """
        from hosts.cases import *
        from hosts.training_cases import *

        in_each_layout(
            every_dtype_and_op,
            partial_results_do_not_overflow,
            sums_of_hosts_that_cancel_do_not_overflow,
            factors_do_not_reach_partial_results,
            sizes_around_every_boundary,
            ranks_get_the_same_bits,
            what_goes_from_rank_to_rank,
            disagreements,
            a_rank_joins,
            links_carry_the_least_possible,
            int8_rounds_once_for_each_host,
        )
        in_each_layout(
            sharded_optimizers_equal_one_process,
            sharded_steps_send_what_plain_ones_do,
            hosts_are_the_workers_of_diloco,
            layouts={"three ranks": [0, 3, 1]},
        )
    """
    assert run_on_hosts(program, (3, 2, 2)).count("passed with") == 5


def test_a_host_whose_shared_memory_is_full(run_on_hosts):
    program = """
        from hosts.cases import *

        fill_shared_memory_of(rank=3)
        checks = sizes_around_every_boundary, disagreements, links_carry_the_least_possible
        in_each_layout(*checks, layouts={"two rails": LAYOUTS["two rails"]})
    """
    output = run_on_hosts(program, (3, 2))
    assert output.count("on host1 (No space left on device)") == output.count("cannot reserve") == 1
