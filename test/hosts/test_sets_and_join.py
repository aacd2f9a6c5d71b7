"""Process sets, join() and the timeline between separate hosts."""

from hosts.namespaces import hosts_or_skip


def test_sets_joins_and_the_timeline_span_hosts(jobs):
    program = """
        from pathlib import Path
        import distopt, test_join, test_timeline
        from distopt.world.lifecycle import current_world

        distopt.init([0, 2, 1])
        assert current_world().spans_hosts
        test_join.test_a_rank_in_join_changes_no_result()
        test_join.test_what_optimizers_ask_of_the_core()
        test_join.test_refusals_and_mismatches_leave_the_job_running()
        test_join.test_random_work_in_overlapping_sets_while_the_timeline_comes_and_goes()
        test_timeline.test_sets_joins_and_any_name(Path())
    """
    with hosts_or_skip(2) as hosts:
        launcher = hosts.launcher(jobs.launcher, [2, 1])
        assert jobs.run(program, 3, launcher=launcher, timeout=240).status == 0
