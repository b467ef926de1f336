// What the editor starts with. The lines are short, for a phone.

const opening = `import numpy as np
import minidl as md
from playground import data, watch

(x, y), held_out = data
classes = y.max() + 1

# Try Wave() among the layers.
class Wave(md.Layer):
    def forward(self, x, ctx):
        return np.sin(3 * x)
`;

const plane = `${opening}
model = md.Sequential([
    md.Dense(16), md.Tanh(),
    md.Dense(16), md.Tanh(),
    md.Dense(classes), md.Softmax(),
], seed=0)

model.fit(
    x, y, validation_data=held_out,
    loss=md.CrossEntropy(),
    optimizer=md.Adam(0.01),
    epochs=150, batch_size=32,
    callbacks=[watch],
)
`;

const digits = `${opening}
model = md.Sequential([
    md.Flatten(),
    md.Dense(64), md.ReLU(),
    md.Dense(classes), md.Softmax(),
], seed=0)

model.fit(
    x, y, validation_data=held_out,
    loss=md.CrossEntropy(),
    optimizer=md.Adam(0.003),
    epochs=6, batch_size=64,
    callbacks=[watch],
)
`;

export const programs = { plane, digits };
