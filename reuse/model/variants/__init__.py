"""What some kinds of model need beside plain attention: adapters, latents, states and quantised weights."""
