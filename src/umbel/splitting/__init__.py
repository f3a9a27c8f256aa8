"""Split a neural network across tiny nodes: plan the split, run it, and write its firmware.

`models` reads networks and examples, `plan` describes a split and its costs, and `search` finds a
cheap one. `runtime` runs a plan on simulated motes, `firmware` exports it as C, and `semantic`
changes the network so that its sensors send less. A dense network is placed weight by weight. Any
other is a graph, whose layers are cut by rows and channels. "The paper" is Holenderski, Lukkien and
Tham, Trade-offs in the Distribution of Neural Networks in a Wireless Sensor Network.
"""
