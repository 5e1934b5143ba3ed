"""The custom resources as pydantic models, and the names that make up devledger's public interface."""
