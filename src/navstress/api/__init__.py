"""The documented import path of the Gymnasium environment, `navstress.api.gym`."""
