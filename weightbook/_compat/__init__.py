"""Every private name of TensorFlow and Keras that weightbook uses. It offers its modules."""
