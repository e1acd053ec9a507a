"""D3Adapter: adapters on one frozen ResNet-18 that detect attacks and route around them."""
