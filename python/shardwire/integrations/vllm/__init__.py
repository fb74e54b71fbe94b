"""vLLM's weight transfer back end and model loader named "shardwire", and the trainer's side."""
