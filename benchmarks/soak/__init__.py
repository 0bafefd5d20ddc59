"""The soak: `omnistage serve` under a paced mix of clients, in which nothing may grow.

Read run.py first. pipelines.py has what is served, and steps.py its functions. clients.py and
realtime.py send the calls, and reference.py checks the models' answers. growth.py samples the
processes and judges them.
"""
