import keras
import distopt.keras as dist

dist.init()
x = keras.random.normal((256, 4), seed=dist.rank())
y = keras.ops.sum(x, axis=1)

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile(dist.DistributedOptimizer(keras.optimizers.SGD(0.1)), loss="mse")
model.fit(x, y, epochs=6, verbose=0)
print(model.get_weights())
