"""The pipelines that come with omnistage.

Each YAML file is a config that can be run by its name; read quickstart.yaml first. A Python file or
package of the same name has that pipeline's own code. painter/ is the toy diffusion model that the
quick start uses, and training/ in the repository says how it was made.
"""
