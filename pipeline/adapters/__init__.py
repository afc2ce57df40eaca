"""What a pipeline does about the training framework that is pulling it.

Frameworks split an iterable a second time, read ahead of the training step, stop at `len()` and resume
without a word to the dataset. So the call stack is the only witness. Each framework has its adapter here.
None of them imports a framework, and none runs for each item unless one that reads ahead was found.
"""
