"""Files made with the tools that people use. Each recipe writes a model and returns inputs."""
