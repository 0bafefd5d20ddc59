from .pipeline import with_pipeline_class

rebuilt = with_pipeline_class
