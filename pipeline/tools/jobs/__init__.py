"""Run the tasks of a long job on all cores or on Ray, and remember which are done."""
