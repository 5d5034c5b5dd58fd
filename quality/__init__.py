"""`make quality`: does a method train as good a model as stock DDP does?"""
