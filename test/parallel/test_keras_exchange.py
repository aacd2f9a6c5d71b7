"""Custom loops: one exchange per update, before any clipping, whatever the ranks have."""

import numpy as np
import pytest

import distopt
import distopt.keras as dist
from keras_kits import (
    KERAS3,
    ON_TENSORFLOW,
    TF_KERAS,
    Twins,
    arrays,
    assert_close,
    assert_in_step,
    assert_same_on_all_ranks,
    by_rank,
    collectives_in,
    data,
    families,
    kit_of,
    mean,
    noise,
    own,
    times,
)

pytestmark = pytest.mark.ranks(2)


@families()
def test_an_update_is_that_of_the_mean_gradient_clipped_once(family):
    kit = kit_of(family)
    for mode in kit.modes("eager", "graph", "xla"):
        twins = Twins(kit, lambda: kit.adam(global_clipnorm=0.5), mode)
        for update in range(3):
            twins.update(by_rank(update))
        twins.check()


@families()
def test_gradients_are_summed_exactly_once(family):
    kit = kit_of(family)
    twins = Twins(kit, op=dist.Sum)
    with collectives_in(kit) as names:
        for update in range(3):
            twins.step(by_rank(update)[dist.rank()])
            twins.plain_step(times(mean(by_rank(update)), 2))
    twins.check()
    assert names.count("gradients") == 3


@families()
def test_a_missing_gradient_is_zero_unless_no_rank_has_one(family):
    kit = kit_of(family)
    ema = {} if family == "legacy" else {"use_ema": True, "ema_overwrite_frequency": 2}
    for mode in kit.modes("eager", "graph"):
        twins = Twins(kit, lambda: kit.adam(**ema), mode)
        twins.update(by_rank(0))
        for update in (1, 2):
            gradients = by_rank(update)
            gradients[0][0] = gradients[0][1] = gradients[1][1] = None
            twins.update(gradients)
        twins.update(by_rank(3))
        twins.check()


@families()
def test_a_rank_may_leave_variables_out_or_have_no_gradient_at_all(family):
    kit = kit_of(family)
    twins = Twins(kit)
    twins.update(by_rank(0))
    gradients = by_rank(1)
    listed = slice(dist.rank(), dist.rank() + 1)
    kit.stepper(twins.optimizer, twins.variables[listed])(gradients[dist.rank()][listed])
    twins.plain_step(times([gradients[0][0], gradients[1][1], None], 0.5))
    twins.update([noise(5), [None] * 3])
    twins.check()
    with pytest.raises(ValueError, match="No gradients"):
        twins.step([None] * 3)


@families()
def test_weights_make_each_item_count_once(family):
    twins = Twins(kit_of(family), mode="graph")
    for update, counts in enumerate([[3, 5], [0, 2]]):
        twins.step(by_rank(update)[dist.rank()], weight=counts[dist.rank()])
        twins.plain_step(mean(by_rank(update), counts))
    twins.step(noise(9), weight=0)
    assert not twins.optimizer.stepped
    twins.check()


@families()
def test_ranks_take_the_weights_and_state_of_rank_0_in_place_of_the_first_update(family):
    kit = kit_of(family)
    for mode in kit.modes("eager", "graph"):
        variables, expected = kit.variables(dist.rank()), kit.variables(0)
        optimizer, plain = kit.adam(learning_rate=0.05 + dist.rank()), kit.adam()
        if dist.rank() == 0:
            kit.stepper(optimizer, variables)(noise(7))
        kit.stepper(plain, expected)(noise(7))
        step = kit.stepper(dist.DistributedOptimizer(optimizer), variables, mode)
        step(noise(dist.rank()))
        assert not optimizer.stepped
        assert_in_step(variables, expected)
        step(by_rank(1)[dist.rank()])
        kit.stepper(plain, expected)(mean(by_rank(1)))
        assert optimizer.stepped
        assert_in_step(variables, expected)


@families("torch", "legacy")
def test_without_broadcast_the_weights_stay_as_they_are(family):
    kit = kit_of(family)
    variables, expected = kit.variables(dist.rank()), kit.variables(dist.rank())
    step = kit.stepper(dist.DistributedOptimizer(kit.adam(), broadcast=False), variables)
    step(by_rank(0)[dist.rank()])
    kit.stepper(kit.adam(), expected)(mean(by_rank(0)))
    assert_close(variables, expected)
    dist.broadcast_variables(variables, 1)
    assert_same_on_all_ranks(variables)
    if dist.rank() == 1:
        assert_close(variables, expected)


@families(*ON_TENSORFLOW)
def test_a_traced_step_starts_from_rank_0_and_is_traced_once(family):
    kit, traces = kit_of(family), []
    model, expected = kit.model(dist.rank()), kit.model(0)
    optimizer, plain = dist.DistributedOptimizer(kit.adam(), accumulate=2), kit.adam()

    def step(model, optimizer, x, y):
        traces.append(optimizer)
        with kit.tf.GradientTape() as tape:
            loss = kit.tf.reduce_mean((model(x) - y) ** 2)
        weights = model.trainable_weights
        if kit.is_keras3:
            optimizer.apply(tape.gradient(loss, weights), weights)
        else:
            optimizer.minimize(loss, weights, tape=tape)

    # Keras's own variables make a function trace twice, unless they exist beforehand.
    build = optimizer._create_all_weights if family == "legacy" else optimizer.build
    build(model.trainable_weights)
    traced = kit.tf.function(lambda x, y: step(model, optimizer, x, y))
    for update in range(2):
        x, y = data(8, update)
        traced(*own(x[:4], y[:4]))
        traced(*own(x[4:], y[4:]))
        step(expected, plain, x, y)
    assert_in_step(model.weights, expected.weights)
    assert traces.count(optimizer) == 1
    graph = traced.get_concrete_function(*own(x[4:], y[4:])).graph.as_graph_def()
    kinds = {node.op for function in graph.library.function for node in function.node_def}
    assert "DistoptExchange" in kinds
    assert not any("PyFunc" in kind for kind in kinds | {node.op for node in graph.node})


@families(*ON_TENSORFLOW)
def test_sparse_gradients_reach_the_optimizer_as_one_process_has_them(family):
    kit, shapes = kit_of(family), [(6, 2), (2,)]
    shape = kit.tf.constant([6, 2])

    def slices(rows, values):
        return kit.tf.IndexedSlices(kit.tf.constant(values), kit.tf.constant(rows), shape)

    def momentum():  # the legacy one leaves other rows alone, so a dense gradient would show
        return kit.optimizers.SGD(0.1, momentum=0.9)

    updates = [[[0, 1, 1], [1, 4]], [[2], None], [None, None], [[5, 0], [3]]]
    for mode, passes in (("eager", 1), ("graph", 1), ("graph", 2)):
        twins = Twins(kit, momentum, mode, shapes, accumulate=passes)
        for update, rows in enumerate(updates):
            parts = [r and (r, *noise(update, len(r), shapes=[(len(r), 2)])) for r in rows]
            bias, part = noise(update, shapes=[(2,)])[0], parts[dist.rank()]
            for _ in range(passes):
                twins.step([part and slices(*part), bias])
            whole = [np.concatenate(column) for column in zip(*filter(None, parts), strict=True)]
            twins.plain_step([slices(whole[0], whole[1] / 2) if whole else None, bias])
        twins.check()


@families("tensorflow", "tf_keras")
def test_sparse_gradients_can_be_dense_clipped_and_compiled(family):
    kit, shapes = kit_of(family), [(6, 2)]
    [values], rows = noise(dist.rank(), shapes=[(3, 2)]), [[0, 1, 1], [1, 4, 5]]
    dense = np.zeros((6, 2), np.float32)
    for rank in range(2):
        np.add.at(dense, rows[rank], noise(rank, shapes=[(3, 2)])[0] / 2)
    for mode, as_dense in (("eager", False), ("eager", True), ("xla", False)):
        twins = Twins(kit, None, mode, shapes, sparse_as_dense=as_dense, clip=dist.ClipNorm(0.1))
        parts = (values, rows[dist.rank()], [6, 2])
        twins.step([kit.tf.IndexedSlices(*map(kit.tf.constant, parts))])
        twins.plain_step([dense * np.float32(0.1 / np.linalg.norm(dense))])
        twins.check()


@families(*TF_KERAS)
def test_gradients_that_were_aggregated_by_hand_are_not_exchanged_again(family):
    kit = kit_of(family)
    twins = Twins(kit, op=dist.Sum)
    optimizer = twins.optimizer
    pairs = zip(kit.tensors(by_rank(0)[dist.rank()]), twins.variables, strict=True)
    if family == "legacy":
        pairs = optimizer._aggregate_gradients(pairs)
        optimizer.apply_gradients(pairs, None, False)
    else:
        pairs = optimizer.aggregate_gradients(pairs)
        optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)
    twins.plain_step(times(mean(by_rank(0)), 2))
    twins.check()


@families(*ON_TENSORFLOW)
def test_the_tape_and_the_wrapper_together_reduce_once(family):
    import distopt.tensorflow

    kit = kit_of(family)
    for passes in (1, 2):
        twins = Twins(kit, op=dist.Sum, accumulate=passes)
        factors = by_rank(0)[dist.rank()]
        for _ in range(passes):
            with distopt.tensorflow.DistributedGradientTape(
                kit.tf.GradientTape(), op=dist.Sum
            ) as tape:
                pairs = zip(twins.variables, factors, strict=True)
                loss = sum(kit.tf.reduce_sum(variable * factor) for variable, factor in pairs)
            twins.step(tape.gradient(loss, twins.variables))
        twins.plain_step(times(mean(by_rank(0)), 2))
        twins.check()


@families()
def test_a_subclass_sees_only_the_reduced_gradients(family):
    kit = kit_of(family)

    class Signed(kit.optimizers.SGD):
        def apply_gradients(self, pairs, **options):
            pairs = [(gradient / abs(gradient), variable) for gradient, variable in pairs]
            return super().apply_gradients(pairs, **options)

    twins = Twins(kit, Signed)
    twins.update(by_rank(0))
    twins.check()
    assert isinstance(twins.optimizer, Signed)


@families("jax")
def test_a_subclass_may_override_stateless_apply(family):
    kit = kit_of(family)

    class Signed(kit.optimizers.SGD):
        def stateless_apply(self, state, grads, weights):
            return super().stateless_apply(state, [g / abs(g) for g in grads], weights)

    twins = Twins(kit, Signed, "graph")
    twins.step(by_rank(0)[dist.rank()])
    twins.plain_step([np.sign(gradient) for gradient in mean(by_rank(0))])
    twins.check()


@families(*KERAS3)
def test_a_multi_optimizer_is_wrapped_whole_or_part_by_part(family):
    kit = kit_of(family)

    def create(wrap=lambda optimizer: optimizer):
        parts = kit.optimizers.OptimizerMap(wrap(kit.adam()), {"v1": wrap(kit.optimizers.SGD())})
        return kit.optimizers.MultiOptimizer(parts)

    twins, variables = Twins(kit, create), kit.variables()
    by_parts = create(dist.DistributedOptimizer)
    for update in range(2):
        twins.update(by_rank(update))
        kit.stepper(by_parts, variables)(by_rank(update)[dist.rank()])
    twins.check()
    assert_in_step(variables, twins.expected)
    with pytest.raises(ValueError, match="already distributed"):
        dist.DistributedOptimizer(by_parts)
    with pytest.raises(dist.DistoptError, match="Wrap the outermost"):
        kit.stepper(kit.LossScaleOptimizer(create(dist.DistributedOptimizer)), variables)(noise(0))


@families()
def test_compression_rounds_what_travels(family):
    kit = kit_of(family)
    options = {"compression": dist.Compression.fp16, "gradient_predivide_factor": 2.0}
    twins = Twins(kit, lambda: kit.optimizers.SGD(1.0), "graph", **options)
    twins.step(by_rank(0)[dist.rank()])
    rounded = [[g.astype(np.float16).astype(np.float32) for g in own] for own in by_rank(0)]
    twins.plain_step([np.float32(np.float16(gradient)) for gradient in mean(rounded)])
    twins.check()


@families("tensorflow", "torch", "jax")
@pytest.mark.parametrize("passes", [1, 2])
def test_weights_of_many_tokens_do_not_overflow_float16_on_the_way(family, passes):
    kit, options = kit_of(family), {"compression": dist.Compression.fp16, "accumulate": passes}
    twins = Twins(kit, lambda: kit.optimizers.SGD(1.0), "graph", **options)
    for _ in range(passes):
        twins.step(by_rank(0)[dist.rank()], weight=1e5 * (1 + dist.rank()))
    twins.plain_step(mean(by_rank(0), [1, 2]))
    assert_in_step(twins.variables, twins.expected, 2e-3)


@families()
def test_local_variables_stay_each_ranks_own(family):
    kit, rank = kit_of(family), dist.rank()
    shapes = [(3, 2), (2 + rank,)]
    variables, expected = kit.variables(shapes=shapes), kit.variables(shapes=shapes)
    optimizer = dist.DistributedOptimizer(kit.adam(), clip=dist.ClipNorm(0.5), loss_scale=8)
    optimizer.register_local_var(variables[1])
    step = kit.scaled_stepper(optimizer, variables, "graph")
    everyone = [noise(r, shapes=[(3, 2), (2 + r,)]) for r in range(2)]
    step([everyone[rank][0], everyone[rank][1] * np.float32(np.inf if rank else 1)])
    assert not optimizer.stepped
    step(everyone[rank])
    whole = [(everyone[0][0] + everyone[1][0]) / 2, everyone[0][1] / 2, everyone[1][1] / 2]
    norm = np.linalg.norm(np.concatenate([part.ravel() for part in whole]))
    kit.stepper(kit.adam(), expected)(times([whole[0], whole[1 + rank]], 0.5 / norm))
    assert_close(variables, expected)
    assert_same_on_all_ranks(variables[:1])
    with pytest.raises(dist.DistoptError, match="after training has begun"):
        optimizer.register_local_var(variables[0])


@families("torch", "tf_keras")
def test_ranks_that_disagree_get_an_error_and_keep_their_weights(family):
    kit = kit_of(family)
    twins = Twins(kit, mode="graph", clip=dist.ClipValue(1 + dist.rank()))
    with pytest.raises(Exception, match=r"ClipValue\(limit=2"):
        twins.step(noise(0))
    assert_close(twins.variables, twins.expected, 0)

    variables = kit.variables(shapes=[(2, 3) if dist.rank() else (3, 2)])
    before = arrays(variables)
    with pytest.raises(distopt.MismatchError, match="v0"):
        kit.stepper(dist.DistributedOptimizer(kit.adam()), variables)(before)
    np.testing.assert_array_equal(arrays(variables)[0], before[0])
