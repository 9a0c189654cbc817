"""What users define: frozen descriptions of agents, tasks and tools. Nothing here runs anything."""
