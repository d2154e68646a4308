"""`InitContext`, and the public calls that fill or check its models.

Read context.py first. It opens a recording (tape/), and watches the modules that are built
(constructors.py). When the `InitContext` block ends, adoption.py "adopts" these modules: it casts
their parameters, binds them to a device, and patches the modules. A "root" is a module of the block
that is not a child of another. materialize.py and load.py then give the models their values.

sharded_init.py and sharded_part.py let code initialise a lazy model after sharding it. verify.py
and fingerprint.py let users check the result.
"""
