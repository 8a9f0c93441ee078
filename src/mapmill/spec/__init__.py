"""The plain data that crosses a process: jobs, tasks, results and events."""
