package shop;

import java.io.Serializable;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.util.Map;

public interface Stock {
    class Line implements Serializable {
        public String sku;
        public int quantity;
    }

    class Values implements Serializable {
        public BigInteger integer;
        public BigDecimal decimal;
        public String text;
        public String binary;
    }

    Values echo(Values values);

    Map<String, Object> lookup(String sku);

    String label(String sku, int quantity);

    int count(Line line);
}
