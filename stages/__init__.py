"""`PipelineStage` and every stage."""
