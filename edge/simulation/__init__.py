"""The PLC simulator, its Modbus master and its conveyor."""
