"""`omnistage run`: sends a batch of prompts through a pipeline, and saves the results in a folder.

Read command.py first. rows/ and input_files.py read the prompts, manifest.py and results.py save
the results, and display.py shows the progress. resume.py implements `--resume`, by comparing what
digests.py, migration.py and code.py compute with what the manifest has stored. Whatever grows with
the number of rows is kept in a dictionary from disk.py.
"""
