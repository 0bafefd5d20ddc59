"""`omnistage bench`: load-tests a pipeline or a server, and says where the time goes.

Read command.py first. load.py sends requests to a target, which is a pipeline in this process
(local.py) or a server (remote.py). figures.py turns the samples into figures, bottleneck.py names
what limited the run, and report.py prints both.
"""
