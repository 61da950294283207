"""The Keras layer and model that apply weight transforms."""
