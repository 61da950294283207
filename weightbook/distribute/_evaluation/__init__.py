"""An evaluation that resumes after it is killed. Start reading at `evaluator`."""
