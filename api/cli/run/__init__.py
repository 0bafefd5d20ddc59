"""`omnistage run`: sends a batch of prompts through a pipeline, and saves the results in a folder.

Read command.py first. rows.py and input_files.py read the prompts, manifest.py saves
the results, and display.py shows the progress. resume.py implements `--resume`, by comparing what
digests.py, migration.py and code.py compute with what the manifest has stored.
"""
